"""The types of progress callbacks."""

from collections.abc import Callable

type FractionCallback = Callable[[float], None]
"""Receives the completed fraction of one stage, from 0 to 1."""

type ProgressCallback = Callable[[str, float], None]
"""Receives the name of the current stage and the completed fraction of the whole task, from 0 to 1."""
