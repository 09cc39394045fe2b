from bertlib.configs import families

is_from_google = families.is_google_electra
google_names = families.google_electra_names
google_config = families.google_electra_config
