"""The ops. Importing this package fills the registry."""

from graphc.support.discovery import import_all

import_all(__name__)
