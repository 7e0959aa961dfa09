"""Watching runs from their folders: the dashboard, the report's content, Prometheus and TensorBoard."""

from .page import render_page
from .run_view import RunStatus, RunView, open_runs
from .site import dashboard
from .tensorboard import export_scalars, following_scalars

__all__ = [
    "RunStatus",
    "RunView",
    "dashboard",
    "export_scalars",
    "following_scalars",
    "open_runs",
    "render_page",
]
