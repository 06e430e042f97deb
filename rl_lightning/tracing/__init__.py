"""Small tensor functions, recorded once and replayed in NumPy.

On a few thousand numbers, torch spends several times as long getting to a kernel as in it. Nothing here knows any
network or loss: it translates the operations that a function really ran, those of its backward pass included.
"""

from rl_lightning.tracing.guard import traceable
from rl_lightning.tracing.lookout import look_again, look_once
from rl_lightning.tracing.traced import Traced

__all__ = ["Traced", "look_again", "look_once", "traceable"]
