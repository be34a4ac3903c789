"""The templates and assets of every page, and the report as one self-contained file."""

import base64
import hashlib
from pathlib import Path

import jinja2
from markupsafe import Markup

from graphlathe.display import charts, likeness, modules, split, tables, units, usage
from graphlathe.report import Report

TEMPLATES = Path(__file__).with_name("templates")
STATIC = Path(__file__).with_name("static")
STYLES = ("base.css", "report.css", "graph.css")
SCRIPTS = ("report.js", "graph-layout.js", "graph-view.js")


def environment(*more_templates: Path) -> jinja2.Environment:
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*more_templates, TEMPLATES]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals.update(
        units=units,
        tables=tables,
        charts=charts,
        likeness=likeness,
        usage=usage.usage,
        graph_data=_graph_data,
        module_tree=modules.module_tree,
        split_tables=split.split_tables,
    )
    return pages


def _graph_data(report: Report) -> dict[str, object]:
    """What graph-view.js draws on each side."""
    causes = {"before": [], "after": [(left.node, left.forced_by) for left in report.transposes]}
    return {
        side: {
            "nodes": nodes,
            "times": [*modules.spelled_times(report.modules, side).items()],
            "causes": causes[side],
        }
        for side, nodes in report.graphs.model_dump().items()
    }


def _inlined(names: tuple[str, ...]) -> tuple[Markup, str]:
    """The assets' text, and the Content-Security-Policy source that allows just that text."""
    text = "\n".join((STATIC / name).read_text(encoding="utf-8") for name in names)
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return Markup(text), f"'sha256-{digest}'"


def report_page(report: Report, name: str, result_path: str | None = None) -> str:
    """The report as HTML that needs no other file and no network."""
    (style, style_source), (script, script_source) = _inlined(STYLES), _inlined(SCRIPTS)
    policy = f"default-src 'none'; style-src {style_source}; script-src {script_source}"
    page = environment().get_template("standalone.html")
    return page.render(
        report=report,
        name=units.plain(name),
        result_path=result_path,
        style=style,
        script=script,
        policy=policy,
    )
