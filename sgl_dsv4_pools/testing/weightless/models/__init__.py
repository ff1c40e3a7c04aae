"""SGLang looks for model classes in this package's modules."""
