import io
import sys
import warnings


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # for a name that the terminal cannot show
    try:
        from .forecast.cli import app
        from .forecast.errors import ForecastError, memory_advice
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error}")
    warnings.formatwarning = lambda message, *place, **more: f"warning: {message}\n"
    try:
        app(prog_name="stkernels")
    except (ForecastError, OSError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not (advice := memory_advice(error)):
            raise
        sys.exit(f"error: {advice}")


if __name__ == "__main__":
    main()
