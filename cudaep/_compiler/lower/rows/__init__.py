"""Independent rows: loops that are turned inside out, so that each row runs its own trips with no barrier.

There are two kinds. In a wide loop, such as an ensemble, the stages have an axis along which they never mix. In a map,
no trip depends on another, and the trips are the rows. Either becomes a `Rows` inside a loop over slices.
"""
