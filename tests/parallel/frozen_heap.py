"""The last import of the server that forks ranks.

A rank's first full collection would copy every page that the fork shares. It can come as early as the unpickling of
the rank's arguments, so the server has to hide its objects from the collector before it forks.
"""

import gc

gc.freeze()
