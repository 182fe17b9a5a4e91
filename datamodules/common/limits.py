"""Limits on the size, count and nesting of what is read. Input past one is refused quickly."""

# Rows and tables.
MAX_ROW_BYTES = 8 * 2**20  # One row, line, cell or small side file.
MAX_DOCUMENT_BYTES = 512 * 2**20  # A JSON file that is read whole.
MAX_NESTING = 100  # Levels in JSON, YAML or XML, and folders in a path.
MAX_TOOL_NESTING = 64  # Levels in the tools, arguments and documents that a chat template gets.
MAX_COLUMNS = 100_000
MAX_ARRAY_CLASSES = 2**24
MAX_CATEGORIES = {"one-hot": 256, "codes": 100_000}  # That one column of a table keeps.
MAX_TEXT_LABELS = 2**17  # The different labels, or folds, in a table's column of text.
MAX_EMPTY_CELLS = 10_000_000  # In a table made of records that have few keys in common.
MAX_CSV_ROW_BYTES = 32 * 2**20
MAX_PARQUET_ROW_BYTES = 64 * 2**20
# A parquet file may decode to this many bytes, or to so many times its size.
MAX_SMALL_PARQUET_BYTES, MAX_PARQUET_EXPANSION = 256 * 2**20, 1_000

# Images.
MAX_IMAGE_FILE_BYTES = 800_000_000
MAX_PIXELS = 500_000_000  # The largest cameras reach 400 million, by combining several shots.
MAX_DECODED_BYTES = 800_000_000  # Converting takes as much again, and the sum stays under 2 GB.
MAX_CIFAR_BATCH_BYTES = 200 * 2**20

# Captions, boxes and masks.
MAX_CAPTION_LENGTH = 100_000
MAX_ANNOTATION_BYTES = 16 * 2**20  # The annotation file of one image.
MAX_YAML_BYTES = 2**18  # PyYAML takes seconds for that.
MAX_CLASSES = 10_000
MAX_KEYPOINTS = 1_000  # Of one object.
MAX_POLYGON_CORNERS = 100_000
MAX_OUTLINE_PIXELS = 4_000_000  # The length of the polygons of one object.
MAX_MASK_PIXELS = 2**28

# Archives. Only what is both this large and this many times its packed size is refused.
MAX_HARMLESS_BYTES, MAX_EXPANSION = 256 * 2**20, 200
MAX_NAME_LENGTH = 4096  # The path of an archive's member.
MAX_HEADER_BYTES = 2**18  # The long name or the attributes of a tar file's member.
MAX_SPARE_FOLDERS = 200_000  # In an archive, beyond ten for each member.
MAX_EXPANDED_NAMES = 1_000_000  # What a pattern such as "{000..127}.tar" stands for.
