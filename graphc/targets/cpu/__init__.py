"""The CPU target and its private ops."""

from graphc.discovery import import_all

import_all(__name__)
