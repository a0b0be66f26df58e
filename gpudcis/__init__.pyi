from .api.detector import Detector as Detector
from .api.detector import detect as detect
from .config import Settings as Settings
from .config import load_settings as load_settings
from .errors import GpudcisError as GpudcisError
from .errors import InputError as InputError
from .report.result_directory import load_result as load_result
from .result import Region as Region
from .result import Result as Result

__version__: str
