"""Fine-tuning of whole networks: batches, augmentation and the training loop."""
