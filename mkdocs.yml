site_name: kprep
site_description: Keras 3 preprocessing layers that are right and fast on TensorFlow, jax and torch
theme: readthedocs

nav:
  - index.md
  - Start:
      - moving-from-keras.md
      - layers.md
      - tables.md
      - files.md
      - backends.md
      - devices.md
  - Train:
      - which-encoding.md
      - encodings.md
      - which-encoding.md
      - target-encoding.md
      - scikit-learn.md
      - embeddings.md
      - training.md
      - large_tables.md
      - scale.md
      - devices.md
      - scikit-learn.md
  - Serve:
      - serving.md
      - saving.md
      - serving.md
      - onnx-export.md
      - onnx-import.md
  - Reference:
      - api.md
      - own_layers.md
      - speed.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

exclude_docs: "*.py"

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fence_doctests.py]
            # A class has more methods than are promised, so the page names those that are.
            members: false
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
