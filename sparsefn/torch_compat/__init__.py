"""Every private name of torch that sparsefn relies on."""
