"""Collections that look like TorchRec's.

TorchRec's configs or modules come in, and modules go out whose tables live in a `TableStore`. They
take a `KeyedJaggedTensor`, and return what TorchRec's return.

`bags` and `sequences` are the two collections, and `collection` is what they have in common.
`lookup` runs them, and `sharding` puts them into a model.
"""

import sys

# Importing this starts the watch for TorchRec's wrappers around our collections.
from tpurec.modules.managed_collision import collection as _collisions

sys.modules[f"{__name__}.collisions"] = _collisions  # as the pickles of release 0.1 name it
