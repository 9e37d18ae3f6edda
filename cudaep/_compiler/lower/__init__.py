"""Lowering: from traced operations to fused stages over buffers, inside structured control flow."""
