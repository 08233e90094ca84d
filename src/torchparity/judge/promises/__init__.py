"""What is still promised where PyTorch leaves a result open. `judge.unspecified` says where each function applies."""
