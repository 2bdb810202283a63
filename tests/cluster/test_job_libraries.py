"""Ray's libraries, unchanged, in a job that grows and is preempted."""

from tests.support import *

NODES = ONE_LARGE_NODE
pytestmark = pytest.mark.slow


def lines_of(path):
    return path.read_text().splitlines() if path.exists() else []


def noting(path):
    def note(*words):
        with path.open("a") as file:
            print(*words, file=file)

    return note


def test_data_keeps_every_row_and_sizes_its_pool_to_the_share(jobs, tmp_path):
    job = jobs(preemptible=True, notice_s=0, limit={"CPU": 2})
    log, hurry = tmp_path / "log", tmp_path / "hurry"
    note = noting(log)

    def pipeline(_kept):
        class Square:
            def __call__(self, batch):
                note(os.getpid())
                time.sleep(0 if hurry.exists() else 1)
                return {"square": batch["id"] ** 2}

        ray.data.DataContext.get_current().enable_progress_bars = False
        pool = ray.data.ActorPoolStrategy(min_size=1, max_size=8)
        rows = ray.data.range(2000, override_num_blocks=200)
        rows = rows.map_batches(Square, compute=pool, num_cpus=1, batch_size=10)
        return sorted(row["square"] for row in rows.iter_rows())

    def goes_on():
        done = len(lines_of(log))
        until(lambda: len(lines_of(log)) > done + 4, 90)

    job.start(pipeline)
    goes_on()
    assert (len(set(lines_of(log))), job.held() <= 2) == (1, True)  # The other CPU is for reading.
    job.set(limit={"CPU": 4})
    until(lambda: len(set(lines_of(log))) >= 2, 90)
    rival = ready_group([CPU] * 8, priority=1)
    until(lambda: all(has_exited(int(pid)) for pid in lines_of(log)))
    rival.remove_bundles([0, 1])
    goes_on()
    hurry.touch()
    assert job.result() == [number**2 for number in range(2000)]
    until_equal(job.held, 0)


def test_tunes_trials_are_confined_and_resume_without_a_failure(jobs, tmp_path):
    job = jobs(preemptible=True, notice_s=0, limit={"CPU": 1})
    gate, log = Gate(tmp_path), tmp_path / "log"
    note = noting(log)

    def sweep(_kept):
        from ray import tune

        def trial(config):
            note(config["n"], bool(tune.get_checkpoint()))
            if not tune.get_checkpoint():
                (folder := tmp_path / str(os.getpid())).mkdir()
                (folder / "state").touch()
                tune.report({"n": -1}, checkpoint=tune.Checkpoint.from_directory(folder))
                tune.report({"n": -1})
            tune.report({"n": gate(config["n"])})

        results = tune.Tuner(
            trial,
            param_space={"n": tune.grid_search([0, 1, 2])},
            run_config=tune.RunConfig(storage_path=str(tmp_path / "results"), verbose=0),
        ).fit()
        return results.num_errors, sorted(each.metrics["n"] for each in results)

    job.start(sweep)
    until_equal(gate.arrivals, 1, 90)
    job.set(limit={"CPU": 2})
    until_equal(gate.arrivals, 2, 90)
    assert job.held() == 2
    ray.util.remove_placement_group(ready_group([CPU] * 8, priority=1))
    gate.open()
    assert job.result() == (0, [0, 1, 2])
    assert sorted(line.split()[1] for line in lines_of(log)) == ["False"] * 3 + ["True"] * 2
    until_equal(job.held, 0)


def test_train_hears_its_deadline_shrinks_to_its_share_and_grows_back(jobs, tmp_path):
    quick = {
        "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "0.5",
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    }
    job = jobs(env=quick, preemptible=True, notice_s=600, limit={"CPU": 4})
    sizes, deadlines, stop = tmp_path / "sizes", tmp_path / "deadlines", tmp_path / "stop"
    note_size, note_deadline = noting(sizes), noting(deadlines)

    def fit(_kept):
        from ray import train
        from ray.train.collective import broadcast_from_rank_zero
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

        def loop():
            if train.get_context().get_world_rank() == 0:
                note_size(train.get_context().get_world_size())
            # get_preemption_info() is a barrier, so every rank must leave in the same round.
            while not broadcast_from_rank_zero(stop.exists()):
                if info := train.get_preemption_info():
                    note_deadline(info.deadline_ms)
                time.sleep(0.2)

        scaling = train.ScalingConfig(
            num_workers=(1, 4), resources_per_worker={"CPU": 2}, elastic_resize_monitor_interval_s=1
        )
        config = train.RunConfig(storage_path=str(tmp_path / "results"))
        return DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit().error

    job.start(fit)
    until_equal(lambda: lines_of(sizes), ["2"], 90)
    rival = rpg.placement_group([{"CPU": 2}] * 3, priority=1)
    until(lambda: lines_of(deadlines), 90)
    (notice,) = (each for each in rpg.history(job.id) if each.event == "NOTICE")
    assert {int(line) for line in lines_of(deadlines)} == {round(notice.deadline * 1000)}
    job.set(notice_s=0)
    until_equal(lambda: lines_of(sizes), ["2", "1"], 90)
    ray.util.remove_placement_group(rival)
    until_equal(lambda: lines_of(sizes), ["2", "1", "2"], 90)
    stop.touch()
    assert job.result() is None
    until_equal(job.held, 0)
