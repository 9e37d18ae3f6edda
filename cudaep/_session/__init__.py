"""`InferenceSession`, and what it does with the caller's feeds, arrays and pickles."""

from cudaep._execution import TIERS, Tier
from cudaep._session.session import InferenceSession, lock_of, waiting_passes

__all__ = ["TIERS", "InferenceSession", "Tier", "lock_of", "waiting_passes"]
