"""Write planning, staging and the pipeline between them. No SGLang."""
