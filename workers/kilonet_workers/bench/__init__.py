"""The measurements behind `kilonet bench`."""
