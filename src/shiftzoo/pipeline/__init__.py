"""The stages of `fit`, the assembly of a run, and DomainBed's protocol."""
