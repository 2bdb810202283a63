#!/usr/bin/env python3
"""Shows that the simulation can fail: breaks a copy of the code in one way at a time.

Usage: make mutants [MUTANTS='[--seeds N] [NAME ...]']

Prints the first seed that catches each mutant, and exits with 1 if any survives.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1]
GENERATED = SOURCES.parents[1] / "build" / "generated"
FOLDERS = ["model", "core", "view", "sim"]

# The file, the text to replace, and what replaces it.
MUTANTS = {
    "forget-request-ids-on-restart": (
        "core/state/journal.cc",
        "for (const Receipt& receipt : entry.receipts) receipts_.Remember(receipt);",
        "",
    ),
    "answer-before-storing": (
        "core/core.cc",
        "effects.push_back(Store{std::move(*entry)});",
        "context_.effects.push_back(Store{std::move(*entry)});",
    ),
    "let-a-younger-gang-pass-a-gatherer": (
        "core/scheduler/cycle.cc",
        "queue_.KeepRoomWhileLeaving(batch);",
        "",
    ),
    "skip-the-fence": (
        "core/ray/native_groups.cc",
        "  native.spec.job_id = seen.job_id;",
        "if (reserved) return Schedule(id, native, Step::kReleaseLeak);"
        "native.spec.job_id = seen.job_id;",
    ),
    "count-own-actors-twice": (
        "view/view.cc",
        "CountUnheard(index, held, -1);",
        "",
    ),
    "never-release-a-leak": (
        "core/ray/native_groups.cc",
        "} else if (!native.node_ids.empty()) {",
        "} else if (false) {",
    ),
    "create-a-spoiled-id-again": (
        "core/ray/native_groups.cc",
        "native.spoiled = reserved;",
        "",
    ),
    "create-an-id-before-the-removed-group-is-due": (
        "core/ray/native_groups.cc",
        "} else if (native.linger_ms > 0) {",
        "} else if (false) {",
    ),
    "leave-actors-on-a-spoiled-id": (
        "core/usage/actors.cc",
        "return actor.carrier_id !=",
        "return false && actor.carrier_id !=",
    ),
    "repeat-a-create-blindly": (
        "core/ray/native_groups.cc",
        "native.step == Step::kReleaseLeak ? Step::kReleaseLeak : Step::kRead",
        "native.step == Step::kRemove ? Step::kRead : native.step",
    ),
    "share-a-node-under-strict-spread": (
        "core/placement/planner.cc",
        "by_node_[n] == 0 ? Capacity(",
        "true ? Capacity(",
    ),
    "leave-the-topology-domain": (
        "core/placement/planner.cc",
        "if (label.empty() || by_node.empty()) return domain;",
        "return domain;",
    ),
    "give-back-a-used-carrier": (
        "core/placement/carriers.cc",
        "if (bundle->record.used && carrier != Carrier::kPlanned) continue;",
        "",
    ),
    "keep-carriers-while-waiting": (
        "core/placement/ray_queue.cc",
        "!gathering_.Gathers(batch) && carriers_.GiveBack(batch)",
        "false",
    ),
    "ignore-where-ray-put-the-probe": (
        "core/placement/allocator.cc",
        "if (!plan) plan = queue_.probes().Follow(batch, demand);",
        "",
    ),
    "wait-alone-as-a-probe": (
        "core/placement/ray_queue.cc",
        "(batch.members.size() == 1 &&",
        "(false &&",
    ),
    "never-gather": (
        "core/placement/gathering.cc",
        "if (gatherer_ == nullptr) gatherer_ = &batch;",
        "",
    ),
    "gather-on-full-nodes": (
        "core/placement/gathering.cc",
        "if (Gathers(batch)) PassOverFullNodes(batch);",
        "",
    ),
    "gather-for-ever": (
        "core/placement/gathering.cc",
        "context_.now_ms >= turn_ends_ms_",
        "false",
    ),
    "gather-in-the-crowd": (
        "core/placement/ray_queue.cc",
        "Line::kGathering",
        "Line::kOrdinary",
    ),
    "forget-the-order": (
        "core/state/group.cc",
        "record.added_ms = context_.now_ms;",
        "",
    ),
    "jump-the-line": (
        "core/placement/ray_queue.cc",
        "if (node.planned.units().empty()) continue;",
        "continue;",
    ),
    "hold-up-the-queue": (
        "core/placement/withdrawals.cc",
        "bool any = false;",
        "bool any = false; return any;",
    ),
    "wait-beside-a-sibling": (
        "core/placement/withdrawals.cc",
        "Group& group = batch.group;\n  if (!batches_.MayClash(group)) return true;",
        "Group& group = batch.group; return true;",
    ),
    "pin-every-carrier": (
        "core/placement/specs.cc",
        "!IsConstrained(group.settings()) &&",
        "false &&",
    ),
    "trust-where-ray-put-it": (
        "core/placement/binder.cc",
        "if (!open->Matches(labels) ||",
        "if (",
    ),
    "show-nothing-beyond-the-line": (
        "core/placement/beacons.cc",
        "if (!batch.queue.unshown) continue;",
        "continue;",
    ),
    "hand-on-with-work-in-it": (
        "core/lifecycle/drains.cc",
        "Remove(group, bundle, TransferStage::kGivenUp);",
        "OnDrained(group, bundle);",
    ),
    "forget-heirs-on-restart": (
        "core/placement/carriers.cc",
        "!record.released || is_succeeded",
        "false",
    ),
    "call-an-evicted-bundle-idle": (
        "view/view.cc",
        " || evicted_.count(index) != 0",
        "",
    ),
    "transfer-against-the-strategy": (
        "core/requests/transfers.cc",
        'if (!IsConstrained(settings)) return "";',
        'return "";',
    ),
    "ignore-priorities-in-line": (
        "core/placement/batches.cc",
        "Policy::RankOf(group, displaced, ++last_id_)",
        "{0, displaced, ++last_id_}",
    ),
    "stay-in-rays-queue-when-outranked": (
        "core/placement/precedence.cc",
        "return Policy::Outranks(each.second, rank) &&",
        "return false &&",
    ),
    "make-way-for-the-hopeless": (
        "core/policy/policy.cc",
        "return missing <=",
        "return true || missing <=",
    ),
    "ignore-min-bundles": (
        "core/policy/policy.cc",
        "return staying - MinBundlesOf(group.record());",
        "return staying;",
    ),
    "one-more-on-each-node": (
        "core/placement/planner.cc",
        "if (count >= most)",
        "if (count >= most + (settings.most_per_node > 0))",
    ),
    "cancel-what-was-withdrawn": (
        "core/ray/native_groups.cc",
        "native.parked && native.goal == Goal::kKeep;",
        "native.parked;",
    ),
    "preempt-the-busy-first": (
        "core/sharing/holdings.cc",
        "usage.HasWork(group, bundle)",
        "!usage.HasWork(group, bundle)",
    ),
    "never-move": (
        "core/sharing/statement.cc",
        "if (!may_move_ ||",
        "if (true ||",
    ),
    "drain-before-the-replacement-is-ready": (
        "core/sharing/yields.cc",
        "|| !HasRoom(group, *replacement);",
        ";",
    ),
    "give-no-notice": (
        "core/sharing/yields.cc",
        "double drain_s = Policy::NoticeFor(group, bundle);",
        "double drain_s = 0;",
    ),
    "preempt-without-a-replacement": (
        "core/sharing/yields.cc",
        "lifecycle_.AddReplacement(group, bundle.shape->spec, {bundle.record.index}).record.index",
        "bundle.record.index",
    ),
    "never-hand-a-victims-carrier-over": (
        "core/sharing/preemptions.cc",
        "if (member->record.used || IsArriving(member->record)) continue;",
        "if (member != nullptr) continue;",
    ),
    "set-no-room-aside": (
        "core/placement/reservations.cc",
        "aside.empty() ?",
        "true ?",
    ),
    "never-back-off": (
        "core/sharing/preemption_checks.cc",
        "group.SetRest(rest);",
        "",
    ),
    "spare-nobody": (
        "core/sharing/yields.cc",
        "return bundle.record.yields->reason != DrainReason::kRequested &&",
        "return false &&",
    ),
    "drain-without-acknowledgements": (
        "core/usage/usage.cc",
        "bundle.record.version <= seen_by_all && ",
        "",
    ),
    "ignore-gaps-in-reports": (
        "core/usage/submitters.cc",
        "+ 1 != report.sequence;",
        "> report.sequence;",
    ),
    "never-recount-actors": (
        "core/usage/actors.cc",
        "void Actors::Recount(const std::string& group_id) {",
        "void Actors::Recount(const std::string& group_id) { return;",
    ),
    "apply-late-updates-to-a-view": (
        "view/view.cc",
        "if (update.group.version > group_.version) {",
        "group_.version = 0; {",
    ),
    "preempt-an-equal": (
        "core/sharing/statement.cc",
        "!Policy::MayPreempt(preemptor_.group, group, *held.bundle)",
        "false",
    ),
    "preempt-what-was-not-offered": (
        "core/sharing/statement.cc",
        "!held.kept || held.overstays",
        "true",
    ),
    "forget-preemptions-on-restart": (
        "core/core.cc",
        "preemptions_.Recover();",
        "",
    ),
    "preempt-for-a-move": (
        "core/policy/policy.cc",
        "!IsMove(waiting) && !waiting.succeeds",
        "!waiting.succeeds",
    ),
    "keep-no-room-for-a-gang": (
        "core/scheduler/cycle.cc",
        "backfill_.OnWaiting(batch);",
        ";",
    ),
    "keep-room-for-ever": (
        "core/placement/batches.cc",
        "if (since_ms == kNever) return true;",
        "return true;",
    ),
    "lend-no-room": (
        "core/sharing/backfill.cc",
        "Policy::MayBorrow(group, rank, keeper->rank) ||",
        "",
    ),
    "ignore-how-long-a-victim-takes": (
        "core/sharing/statement.cc",
        "held.busy, held.wait_ms}",
        "held.busy}",
    ),
    "never-look-for-quicker-victims": (
        "core/sharing/preemption_planner.cc",
        "return other &&",
        "return false &&",
    ),
    "never-shorten-a-notice": (
        "core/lifecycle/lifecycle.cc",
        "if (changes.notice_s) drains_.HastenVictims(group);",
        "",
    ),
    "add-up-fractions": (
        "core/sharing/statement.cc",
        "if (whole) whole_devices_.insert(name);",
        "",
    ),
    "give-no-bundle-a-successor": (
        "core/usage/actors.cc",
        "return actors_.at(key).may_restart;",
        "return false;",
    ),
    "remove-a-carrier-under-a-restart": (
        "core/scheduler/cycle.cc",
        "if (!AwaitsRestarts(batch.group, *bundle))",
        "",
    ),
    "hand-nothing-back": (
        "core/lifecycle/drains.cc",
        "if (batch == nullptr) return;",
        "return;",
    ),
    "preempt-while-room-is-handed-back": (
        "core/placement/batches.cc",
        "placement.awaited.insert(index);",
        ";",
    ),
    "stay-on-a-draining-node": (
        "core/maintenance/node_drains.cc",
        "!Policy::LeavesDrainingNodes(group)",
        "true",
    ),
    "stay-on-a-cordoned-node": (
        "core/maintenance/node_drains.cc",
        "for (const auto& [node_id, cordon] : cordons_) Empty(cordon);",
        "",
    ),
    "forget-cordons-on-restart": (
        "core/state/replay.cc",
        "cordons[cordon.node_id] = cordon;",
        "",
    ),
    "wait-for-a-cordoned-node": (
        "core/placement/specs.cc",
        "open->Narrow(kNodeIdLabel, {true, cluster.cordoned()});",
        ";",
    ),
    "reuse-an-id-that-has-tasks": (
        "core/usage/id_pool.cc",
        "submitters_.ClearVersion(group);",
        "~0ull;",
    ),
    "forget-reused-ids-on-restart": (
        "core/placement/carriers.cc",
        "homes_.Reuse(group, record);",
        "",
    ),
    "keep-a-change-off-the-record": (
        "core/state/group.cc",
        "DecideOnChange(context_, record_, bundle.record, record);",
        "",
    ),
    "stand-in-line-without-rivals": (
        "core/placement/ray_queue.cc",
        "if (cluster_.HasBacklogFor(need)) return true;",
        "return true;",
    ),
    "keep-a-refused-carrier-in-line": (
        "core/placement/ray_queue.cc",
        "if (bundle->record.used || !batches_",
        "if (true || !batches_",
    ),
    "ignore-the-backlog": (
        "core/placement/ray_queue.cc",
        "if (cluster_.HasBacklogFor(need)) return true;",
        "",
    ),
    "let-a-younger-batch-into-line-first": (
        "core/placement/ray_queue.cc",
        "if (std::exchange(batch.queue.has_called, true)) return false;",
        "return false;",
    ),
    "show-a-move-by-a-beacon": (
        "core/placement/beacons.cc",
        "&& demand.off.empty() &&",
        "&&",
    ),
    "show-a-resize-in-pieces": (
        "core/placement/beacons.cc",
        "need.together += recent.at(shape);",
        ";",
    ),
    "show-a-resize-whole-for-ever": (
        "core/placement/beacons.cc",
        "context_.now_ms - batch.started_ms < kTogetherMs;",
        "1;",
    ),
    "leave-a-beacon-for-what-has-room": (
        "core/scheduler/cycle.cc",
        "queue_.OnShownLess();",
        ";",
    ),
    "transfer-past-a-waiting-carrier": (
        "core/requests/resize_handler.cc",
        "if (placer_.queue().IsReadyForHeirs(*to)) return true;",
        "return true;",
    ),
}


# The same, for the runs in which queues are set.
QUEUE_MUTANTS = {
    "count-others-work-as-capacity": (
        "core/placement/admission.cc",
        "NamedPartOf(node.room_soon)",
        "NamedPartOf(node.total)",
    ),
    "count-a-draining-node-as-capacity": (
        "core/placement/admission.cc",
        "node.draining ? Resources() :",
        "",
    ),
    "share-out-beyond-a-limit": (
        "core/policy/shares.cc",
        "demand = std::min(demand, account.LimitOf(resource).value_or(demand));",
        "",
    ),
    "share-a-shortage-evenly": (
        "core/policy/shares.cc",
        "static_cast<long double>(guarantee)",
        "1",
    ),
    "ignore-weights": ("core/policy/shares.cc", "account.settings.weight", "1"),
    "ignore-the-queues-priorities": (
        "core/policy/shares.cc",
        "a.account->settings.priority > b.account->settings.priority",
        "false",
    ),
    "give-free-room-by-age": (
        "core/placement/admission.cc",
        "since == 0 && by_queue.size() <= 1",
        "true",
    ),
    "lend-nothing": (
        "core/policy/entitlement.cc",
        "over = limit && charged.Get(name) + units > *limit",
        "over = charged.Get(name) + units > account.guarantee.Get(name)",
    ),
    "reclaim-beyond-the-share": (
        "core/policy/entitlement.cc",
        "total.Get(name) > account.share.Get(name)",
        "false",
    ),
    "reclaim-from-a-guarantee": (
        "core/policy/entitlement.cc",
        "return allotted > entitled;",
        "return true;",
    ),
    "reclaim-from-a-share": (
        "core/policy/entitlement.cc",
        "allotted > share &&",
        "allotted > 0 ||",
    ),
    "keep-a-fraction-of-a-share": (
        "core/policy/entitlement.cc",
        "share - share % Resources::kOne",
        "share",
    ),
    "reclaim-from-any-queue-first": (
        "core/sharing/reclaim.cc",
        "level.excess = ExcessOf",
        "ExcessOf",
    ),
    "ignore-max-notice": (
        "core/policy/policy.cc",
        "account ? account->settings.max_notice_s : INFINITY",
        "double{INFINITY}",
    ),
    "let-a-victim-opt-out": (
        "core/sharing/preemption_checks.cc",
        "sound |= account != nullptr && !marked;",
        "",
    ),
    "keep-victims-through-new-queues": (
        "core/sharing/preemption_checks.cc",
        "(marked || queues_changed)",
        "marked",
    ),
    "wait-for-an-endless-drain": (
        "core/sharing/yields.cc",
        "lifecycle_.drains().Hasten(group, bundle, Policy::NoticeFor(group, bundle), &taker);",
        "",
    ),
    "let-priority-count-between-queues": (
        "core/sharing/reclaim.cc",
        "return preemptor_.entitlement.Reclaims();",
        "return !Policy::Outranks(holder, taker);",
    ),
    "keep-min-bundles-beyond-the-guarantee": (
        "core/sharing/statement.cc",
        "option.usable = level.below_minimum = true;",
        ";",
    ),
    "ignore-min-bundles-within-the-guarantee": (
        "core/policy/entitlement.cc",
        "guarded > of.entitled.Get(resource)",
        "true",
    ),
    "borrow-without-being-preemptible": (
        "core/policy/entitlement.cc",
        "beyond = fixed != nullptr &&",
        "beyond = false &&",
    ),
    "ignore-a-limit": ("core/policy/entitlement.cc", "over = limit &&", "over = false &&"),
    "preempt-at-a-limit-without-making-way": (
        "core/sharing/least_harm.cc",
        "!best || preemptor.entitlement.shortfall.empty()",
        "true",
    ),
    "keep-no-guarantee-for-a-gang": (
        "core/placement/admission.cc",
        "bar = batch.quota.kept = {Bar::kKept, kept};",
        "",
    ),
    "never-mix-victims": ("core/policy/entitlement.cc", "if (!beyond_share_) return", "return"),
    "let-ray-pass-a-limit": ("core/placement/ray_queue.cc", "batch.quota.competes ||", ""),
    "show-what-is-beyond-a-limit": (
        "core/placement/ray_queue.cc",
        "= batch.quota.shown &&",
        "= true &&",
    ),
    "transfer-round-a-limit": (
        "core/requests/resize_handler.cc",
        "{CheckTransferToQueue, CheckTransferToJob}",
        "{CheckTransferToJob}",
    ),
    "configure-round-a-limit": (
        "core/requests/resize_handler.cc",
        "why = CheckChangeOfQueue(queues_, groups, request.sharing);",
        "",
    ),
    "forget-queues-on-restart": ("core/state/journal.cc", "group.OpenAccount(queues_);", ""),
}
# These are tried with --jobs.
JOB_MUTANTS = {
    "ignore-a-jobs-limit": (
        "core/placement/admission.cc",
        "if (BarsForItsJob(batch)) return true;",
        "",
    ),
    "let-ray-place-beyond-a-jobs-limit": (
        "core/placement/ray_queue.cc",
        " || batch.job_quota.competes ||",
        " ||",
    ),
    "forget-a-jobs-groups-on-restart": (
        "core/lifecycle/lifecycle.cc",
        "if ((group.settings().role == Role::kWork) == work_groups) JoinJob(group);",
        "if (group.settings().role == Role::kWork && work_groups) JoinJob(group);",
    ),
    "keep-a-jobs-first-limit": (
        "core/state/group.cc",
        "if (has_new_limit) job_->limit = changes.limit->resources;",
        "",
    ),
    "forget-the-old-index-at-a-second-replacement": (
        "core/state/group.cc",
        "record.origin = OriginOf(At(replaces->index).record);",
        "record.origin = replaces->index;",
    ),
}
# These show only in a narrow moment of one contest, so their runs are all contests.
CONTEST_MUTANTS = {
    "forget-that-a-claimed-actor-may-restart": (
        "core/usage/actors.cc",
        'Proof::kClaimed, "", request.may_restart},',
        "Proof::kClaimed},",
    ),
    "hand-over-a-restartable-actor-that-turns-up": (
        "core/sharing/preemption_checks.cc",
        "!yields_.HandsOverActors(*of, *victim)",
        "true",
    ),
}
MUTANTS |= QUEUE_MUTANTS | JOB_MUTANTS | CONTEST_MUTANTS
FLAGS = dict.fromkeys(QUEUE_MUTANTS, ("--queues",)) | dict.fromkeys(JOB_MUTANTS, ("--jobs",))
FLAGS |= dict.fromkeys(CONTEST_MUTANTS, ("--contests",))


def compile_file(root, source):
    cache = ["ccache"] if shutil.which("ccache") else []
    command = [
        "g++",
        "-std=c++17",
        "-O1",
        "-I.",
        f"-I{GENERATED}",
        "-c",
        source,
        "-o",
        f"{source}.o",
    ]
    subprocess.run(cache + command, cwd=root, check=True)


def link(root, program):
    subprocess.run(["g++", *root.glob("**/*.o"), "-o", root / program], check=True)


def simulate(program, first, seeds, flags):
    """Returns the first failure, as "seed N failed ...", or None."""
    command = [program, "--first", str(first), "--seeds", str(seeds), *flags]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    return run.stdout.splitlines()[0] if run.returncode else None


def try_mutant(root, name, seeds):
    source, old, new = MUTANTS[name]
    path, compiled = root / source, root / f"{source}.o"
    text, sound = path.read_text(), compiled.read_bytes()
    if text.count(old) != 1:
        sys.exit(f"{name}: {source} no longer has exactly one {old!r}. Update the mutant.")
    path.write_text(text.replace(old, new))
    compile_file(root, source)
    link(root, "mutant")
    path.write_text(text)
    compiled.write_bytes(sound)
    failure = simulate(root / "mutant", 1, seeds, FLAGS.get(name, ()))
    if failure and simulate(root / "sound", failure.split()[1], 1, FLAGS.get(name, ())):
        sys.exit(f"The unchanged code fails too, so this proves nothing: {failure}")
    return failure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=30000)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MUTANTS))
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(MUTANTS):
        parser.error(f"there is no mutant called {name}")

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for folder in FOLDERS:
            shutil.copytree(SOURCES / folder, root / folder)
        for path in sorted(root.glob("**/*.cc")):
            compile_file(root, str(path.relative_to(root)))
        link(root, "sound")
        survivors = 0
        for name in arguments.names or MUTANTS:
            failure = try_mutant(root, name, arguments.seeds)
            survivors += failure is None
            print(f"{name}: {failure or 'SURVIVED'}", flush=True)
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main())
