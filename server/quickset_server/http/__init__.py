"""What every route needs of HTTP: access, bodies, errors and streaming."""
