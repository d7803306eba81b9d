"""torchtitan's TOML files and command lines, as dropless settings."""

from dropless.compat.torchtitan.translation import translate

__all__ = ["translate"]
