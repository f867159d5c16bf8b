site_name: sparsefn
strict: true
theme: {name: readthedocs, highlightjs: false}
validation: {anchors: warn, omitted_files: warn}
exclude_docs: "*.py"
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            extensions: [docs/fences.py]
            show_root_heading: true
            show_source: false
nav:
  - guide.md
  - Compress: [pruning.md, quantization.md, activations.md, oneshot.md, reparametrizing.md, channels.md, slimming.md, tuning.md]
  - Train: [step.md, loops.md, optimizers.md, losses.md, distributed.md]
  - Ship: [export.md, executorch.md, huggingface.md, gguf.md, onnx.md, file-format.md]
  - Tools: [recipes.md, command-line.md, analysis.md, migration.md]
  - Extend: [extending.md, own-pruner.md, own-format.md, architecture.md]
  - Look up: [transforms.md, reference.md, figures.md, contributing.md]
