"""torchtitan's TOML files and command lines, as dropless settings."""

from dropless.compat.torchtitan.translation import renamed, translate

__all__ = ["renamed", "translate"]
