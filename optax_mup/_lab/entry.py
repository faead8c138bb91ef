"""The `optax-mup` command. It imports nothing optional, so that it can say what is missing."""

import importlib.util
import os
import sys
from collections.abc import Sequence

from optax_mup._lab.errors import Stranding, UserError

_TRAIN_EXTRA = ("flax", "pydantic", "tomli_w", "rich", "matplotlib", "orbax", "filelock", "tyro")
_TRAIN_EXTRA += ("etils", "psutil", "tensorboardX")


def main(arguments: Sequence[str] | None = None) -> int:
    # Where TensorFlow is installed, `epath` would reach buckets through it, for Orbax too. It
    # reads this once, when any path is first used.
    os.environ["EPATH_USE_TF"] = "false"
    try:
        if missing := [name for name in _TRAIN_EXTRA if importlib.util.find_spec(name) is None]:
            raise UserError(
                f"the command needs the `train` extra, but cannot find {', '.join(missing)}. "
                'Run `pip install ".[train]"` in a clone of optax-mup, or add `[train]` to the '
                "wheel or URL that you installed."
            )
        from optax_mup._lab import cli

        cli.run(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        print(f"optax-mup: {error}", file=sys.stderr)
        if isinstance(error, Stranding):
            # An orderly exit would wait five minutes for the others, and then abort.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(error.exit_status)
        return error.exit_status
    except ImportError as error:
        # Pip leaves an old Flax beside a JAX that it cannot load under, as on some Colab images.
        cause = str(error).partition("\n")[0]
        print(
            f"optax-mup: the installed packages do not work together: {cause}. Run "
            "`pip install --upgrade flax orbax-checkpoint`.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("optax-mup: interrupted.", file=sys.stderr)
        return 130
    return 0
