"""Rendering of report.html, a self-contained file. This module does not import matplotlib, which is slow to load."""

from pathlib import Path

import jinja2

from shiftzoo.model.results import FitResults
from shiftzoo.model.site import SiteEvaluation
from shiftzoo.report import site_summary, summary, tables


def write_html_report(template_name: str, output_directory: Path, **context: object) -> None:
    """Render a template to report.html. It receives the variables in `context`, and the module `tables`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        trim_blocks=True,
        # Templates are not type-checked, so a misspelled attribute must raise instead of omitting a section.
        undefined=jinja2.StrictUndefined,
    )
    html = environment.get_template(template_name).render(tables=tables, **context)
    (output_directory / "report.html").write_text(html, encoding="utf-8", errors="backslashreplace")


def write_site_report(evaluation: SiteEvaluation, fit_results: FitResults | None, output_directory: Path) -> None:
    """Write the report of an adapted run. `fit_results` belong to the run that it was adapted from."""
    write_html_report(
        "site.html.jinja",
        output_directory,
        evaluation=evaluation,
        title=site_summary.format_site_title(evaluation),
        summary=site_summary.summarize_adaptation(evaluation),
        fit_summary=summary.summarize_fit(fit_results) if fit_results else None,
    )
