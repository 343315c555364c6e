"""What every importer uses to turn its source's ops into the spec's."""
