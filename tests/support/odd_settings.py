"""Settings of a connection that change how values are read, written or compared."""

ODD = {
    "standard_conforming_strings": "off", "escape_string_warning": "off", "array_nulls": "off",
    "transform_null_equals": "on", "quote_all_identifiers": "on", "extra_float_digits": "-15",
    "DateStyle": "ISO,DMY", "IntervalStyle": "sql_standard", "TimeZone": "Pacific/Chatham",
    "bytea_output": "escape", "timezone_abbreviations": "India", "search_path": "pg_temp",
    "default_text_search_config": "simple", "plpgsql.extra_errors": "all", "enable_tidscan": "off",
    "default_transaction_isolation": "serializable", "row_security": "off",
}  # fmt: skip
ODD_OPTIONS = " ".join(f"-c {name}={setting}" for name, setting in ODD.items())
