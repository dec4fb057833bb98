"""How large and how deep a row may be. Past these a file is refused before it can fill the memory."""

from overopt.base.errors import UserError

ROW_SIZE = 128_000_000  # characters: a best-of-n row of 12,600 answers, each 10,000 long
ROW_COMMAS = 10_000_000  # bounds the values in a JSON row, which take far more memory than their text
NESTING = 64
BLANK_LINES = 2_000_000  # one after another; a spreadsheet can export 1,048,576
PARQUET_GZIP_RATIO = 200
LARGEST_SCORE = 1e50  # variances and fits take powers of a score, which must stay finite


def row_too_large(origin: str) -> UserError:
    return UserError(
        f"{origin}: a row is larger than the limit of {ROW_SIZE:,} characters. "
        "Look for a quote or bracket left open, or split it into several rows."
    )


def too_many_blanks(origin: str) -> UserError:
    return UserError(f"{origin}: more than {BLANK_LINES:,} blank lines or spaces in a row. Remove them.")
