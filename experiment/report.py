"""A run's report: the dashboard's view of it, as one file."""

from .monitoring import RunView, render_page
from .run_folder import RunFolder, Summary


def write_report(folder: RunFolder, summary: Summary) -> None:
    """Of a run whose history is whole, and which is about to store this summary."""
    folder.write("report.html", render_page([RunView(folder.path)], summary).encode())
