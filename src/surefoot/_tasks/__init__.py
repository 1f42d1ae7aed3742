"""One package a task: it joins data, model, loss, evaluation and drawing."""
