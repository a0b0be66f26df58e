from .result_directory import load_result, write_result
from .schema import SummaryRow, read_summary_row
from .worklist import write_worklist

__all__ = ["SummaryRow", "load_result", "read_summary_row", "write_result", "write_worklist"]
