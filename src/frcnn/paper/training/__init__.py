"""The paper's training schemes, and what its ancestors learn by other means than gradients."""
