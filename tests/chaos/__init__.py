"""A bounded run of writers and faults on local servers, and a checker of the promises."""
