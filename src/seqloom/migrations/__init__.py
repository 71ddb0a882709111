"""All that knows an older format. `seqloom.stored` calls it, and nothing else imports it.

| Format | Differs from the next in |
| --- | --- |
| 1 | The names of weights, the layout of `state.json`, and how data was read and held out |
| 2 | The defaults. It stores neither its rules for text nor which examples were held out |

Opening changes nothing in a user's folder: what has to be rewritten is written to the cache.
"""

from seqloom.migrations.examples import described_data, held_out
from seqloom.migrations.folders import (
    assets_folder,
    list_outputs,
    model_weights,
    upgrade_saved,
    with_current_checkpoints,
)
from seqloom.migrations.settings import model_settings, run_settings, version_of, without_retired

__all__ = [
    "assets_folder",
    "described_data",
    "held_out",
    "list_outputs",
    "model_settings",
    "model_weights",
    "run_settings",
    "upgrade_saved",
    "version_of",
    "with_current_checkpoints",
    "without_retired",
]
