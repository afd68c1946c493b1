//! Links `side.c`. Its functions are declared where they are used, in `../mixed.rs`.
