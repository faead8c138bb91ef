"""The `optax-mup` command. It imports nothing optional, so that it can say what is missing."""

import os
import sys
from collections.abc import Sequence

from optax_mup._lab.errors import Abort, UserError


def main(arguments: Sequence[str] | None = None) -> int:
    # Where TensorFlow is installed, `epath` would reach buckets through it, for Orbax too. It
    # reads this once, when any path is first used.
    os.environ["EPATH_USE_TF"] = "false"
    try:
        from optax_mup._lab import cli

        cli.run(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        print(f"optax-mup: {error}", file=sys.stderr)
        if isinstance(error, Abort):
            # At a normal exit, JAX would wait five minutes for the other processes.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(error.exit_status)
        return error.exit_status
    except ImportError as error:
        # Either the extra is missing, or pip has left an old Flax beside a newer JAX, as on Colab.
        cause = str(error).partition("\n")[0]
        print(
            f"optax-mup: {cause}. The command needs the `train` extra: run `pip install "
            '".[train]"` in a clone of optax-mup, or add `[train]` to the wheel or URL that you '
            "installed. If you have it, run `pip install --upgrade flax orbax-checkpoint`.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        print("optax-mup: interrupted.", file=sys.stderr)
        return 130
    return 0
