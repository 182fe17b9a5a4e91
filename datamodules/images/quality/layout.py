"""What the cache keeps of each image, so that it can be judged without another decode."""

import numpy as np

# The order of the scores that come from pixels. A higher score is worse.
PIXEL_KINDS = ("blurry", "noisy", "overexposed", "dark", "blank")
BLURRY, NOISY, OVEREXPOSED, DARK, BLANK = range(len(PIXEL_KINDS))

# A sketch is the picture, less any plain background around it, squeezed into a square. Its bytes
# are the brightness, two planes of colour, the picture's top, bottom, left and right in 255ths of
# the image, and how many of the square's rows and columns it had the pixels to fill.
SIDE = 32
COLOUR_SIDE = 16
RED_AT = SIDE**2
BLUE_AT = RED_AT + COLOUR_SIDE**2
BOX_AT = BLUE_AT + COLOUR_SIDE**2
FILLED_AT = BOX_AT + 4
SKETCH_BYTES = FILLED_AT + 2

# The hash is a sketch's lowest frequencies, as int8 with this norm, or zeros for a flat image.
HASH_BYTES = 32
HASH_NORM = 127

MEASURES = np.dtype([("scores", np.float32, len(PIXEL_KINDS)), ("hash", np.int8, HASH_BYTES)])
