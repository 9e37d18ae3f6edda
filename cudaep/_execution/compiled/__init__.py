"""The compiled tier at run time: a `Program` is loaded as an `Executable`, whose `Instance`s hold a run's memory."""

from cudaep._execution.compiled.executable import BrokenAssumption, Executable, Instance
from cudaep._execution.compiled.loading import load
from cudaep._execution.compiled.memory import LaunchLimits

__all__ = ["BrokenAssumption", "Executable", "Instance", "LaunchLimits", "load"]
