"""The package's version, which the client and its workers must share, and those of the array API that it meets."""

ARRAY_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
__version__ = "0.2.0.dev0"
