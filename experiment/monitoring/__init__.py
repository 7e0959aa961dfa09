"""Watching runs from their folders: the dashboard, the report's content, Prometheus and TensorBoard."""

from .page import render_page
from .run_view import RunView, Status, open_runs
from .site import dashboard
from .tensorboard import export_scalars, following_scalars

__all__ = [
    "RunView",
    "Status",
    "dashboard",
    "export_scalars",
    "following_scalars",
    "open_runs",
    "render_page",
]
