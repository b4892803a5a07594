# What scripts/setup.sh installs, for people without root:
#   conda env create -f environment.yml && conda activate train_gpt && make
name: train_gpt
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cxx-compiler
  - make
  - mpich
  - cli11
  - nlohmann_json
  - xxhash
  - gtest
  - libboost-devel
  - python>=3.10
  - pip
