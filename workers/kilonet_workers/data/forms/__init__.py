"""The forms that a data set can have on disk, and a reader that indexes each.

`recognition.py` finds a split's files from names alone. `indexing.py` looks inside them and calls the reader for their
form: `folders.py`, `flat.py`, `lists.py`, `shards.py` or `parquet.py`. A new form's reader is added there. A pack needs
no reader, as `packed.py` opens its stored index.
"""
