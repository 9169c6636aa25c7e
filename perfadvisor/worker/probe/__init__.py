"""The probe, which runs inside the script. It needs only the standard library, pluggy and torch."""
