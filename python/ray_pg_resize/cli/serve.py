"""The commands for Ray Serve."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import yaml
from rich.table import Table
from rich.text import Text

from ray_pg_resize.cli import render
from ray_pg_resize.cli.options import formats, needs_serve, on_cluster
from ray_pg_resize.text import printable


@click.group()
def serve() -> None:
    """See, change and check Ray Serve's elastic deployments."""


def _row(app: dict[str, Any], deployment: dict[str, Any]) -> Iterator[Text]:
    from ray_pg_resize.serve import status

    own, group = deployment["settings"], deployment["group"]
    mine = {*deployment["spares"], *(each["bundle"] for each in deployment["replicas"])}
    nodes = {each["node_id"] for each in deployment["replicas"] if each["node_id"]}
    for bundle in group["bundles"] if group else ():
        nodes.update(bundle["node_ids"] if bundle["index"] in mine else ())
    shown = [node_id[:8] for node_id in sorted(nodes)]
    yield Text(printable(f"{app['name']}/{deployment['name']}"))
    yield Text(deployment["status"], status.COLOURS.get(deployment["status"], "yellow"))
    yield Text(status.replica_counts(deployment))
    yield Text(group["summary"] if group else "-" if deployment["elastic"] else "plain")
    yield Text(f"{len(deployment['spares'])} of {own['headroom']}" if own else "-")
    yield Text(f"{own['priority']}{', preemptible' * own['preemptible']}" if own else "-")
    yield Text(" ".join(shown[:3]) + f" and {len(shown) - 3} more" * (len(shown) > 3) or "-")


def _remarks(app: dict[str, Any]) -> Iterator[str]:
    if app["status"] != "RUNNING":
        # Each refusal is told below, by its deployment.
        told = any(
            each["message"] and each["message"] in app["message"] for each in app["deployments"]
        )
        yield f"{app['name']} is {app['status']}. {'' if told else app['message']}".strip()
    for each in app["deployments"]:
        changed = [f"{name} {each['settings'][name]}" for name in each["overridden"]]
        lines = [each["message"], *(each["group"]["waiting"] if each["group"] else ())]
        lines.append(f"Changed since it was deployed: {', '.join(changed)}." * bool(changed))
        yield from (f"{app['name']}/{each['name']}: {line}" for line in lines if line)


@serve.command("status")
@needs_serve
@on_cluster
def show_status(namespace: str | None, format: str) -> None:
    """Show applications, replicas, bundles, nodes and spares, and why anything waits."""
    from ray_pg_resize.serve import status

    found = status.survey()
    if format != "table":
        return render.dump(found, format)
    for line in ["The integration is on."] * found["integration"] + found["notes"]:
        click.echo(printable(line))
    headings = "DEPLOYMENT", "STATUS", "REPLICAS", "BUNDLES", "SPARES", "PRIORITY", "NODES"
    table = Table(*headings, box=None, pad_edge=False)
    for app in found["applications"]:
        for deployment in app["deployments"]:
            table.add_row(*_row(app, deployment))
    if table.rows:
        render.print_whole(table)
    for app in found["applications"]:
        for remark in _remarks(app):
            click.echo("\n  ".join(map(printable, remark.strip().splitlines())))


@serve.command("set")
@click.argument("target", metavar="APP/DEPLOYMENT")
@click.option("--headroom", type=click.IntRange(0, 10_000), help="How many spares to keep.")
@click.option(
    "--priority", type=click.IntRange(-1_000_000, 1_000_000), help="Higher ones get room first."
)
@click.option(
    "--preemptible/--no-preemptible",
    default=None,
    help="Whether higher priorities may take its replicas beyond min_replicas.",
)
@needs_serve
@on_cluster
def set_settings(namespace: str | None, target: str, format: str, **changes: Any) -> None:
    """Change a running deployment, until a deploy changes that setting. No replica restarts."""
    if all(value is None for value in changes.values()):
        raise click.UsageError("Give --headroom, --priority or --preemptible.")
    change(target, format, **changes)


def change(target: str, format: str, **changes: Any) -> None:
    import ray_pg_resize.serve as rserve
    from ray_pg_resize.serve.discovery import application_names

    # Either name may have a slash in it.
    apps = [app for app in application_names() if target.startswith(f"{app}/")]
    app = max(apps, key=len, default=target.partition("/")[0])
    if not target[len(app) + 1 :]:
        raise click.UsageError("Name it as APP/DEPLOYMENT. See: ray-pg-resize serve status")
    try:
        now = rserve.configure(target[len(app) + 1 :], app, **changes)
    except rserve.DeploymentException as error:
        raise click.ClickException(str(error)) from None
    if format != "table":
        return render.dump(now, format)
    click.echo(
        f"It now has headroom {now['headroom']} and priority {now['priority']}, and is "
        f"{'' if now['preemptible'] else 'not '}preemptible."
    )


@serve.command("restart-controller")
@needs_serve
@on_cluster
def restart_controller(namespace: str | None, format: str) -> None:
    """Restart the controller on the release now installed on the head. Replicas keep serving."""
    from ray_pg_resize.serve import discovery

    discovery.restart_controller()
    if format == "table":
        click.echo("Serve's controller has restarted.")


@serve.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--allow-warnings", is_flag=True, help="Fail only for what a deploy would refuse.")
@formats
@needs_serve
def check(file: Path, allow_warnings: bool, format: str) -> None:
    """Judge a file for `serve deploy`, without a cluster. It fails on any error or warning.

    A file named *.json is read as the REST API reads it.
    """
    from ray_pg_resize import documents
    from ray_pg_resize.serve import config_file

    if file.stat().st_size > config_file.MOST_BYTES:
        raise click.ClickException("The file is too large: the limit is 4 MiB.")
    kind = "JSON" if file.suffix.lower() == ".json" else "YAML"
    read = documents.read_json if kind == "JSON" else documents.read_yaml
    try:
        document = read(file.read_text("utf-8-sig"))
    except UnicodeDecodeError:
        raise click.ClickException("Serve reads only UTF-8. Save the file as that.") from None
    except (yaml.YAMLError, OSError, ValueError, TypeError, RecursionError) as error:
        why = "\n".join(map(printable, str(error).splitlines()))
        raise click.ClickException(f"The file cannot be read as {kind}: {why}") from None
    try:
        found = list(config_file.findings(document))
    except RecursionError:
        raise click.ClickException("The file's values are nested too deeply.") from None
    if format != "table":
        render.dump([each._asdict() for each in found], format)
    for each in found if format == "table" else ():
        click.echo(printable(f"{each.level:<9}{each.where}: {each.text}"))
    if any(
        each.level == "error" or (each.level == "warning" and not allow_warnings) for each in found
    ):
        raise click.exceptions.Exit(1)
