# The search that crda() makes, over the authors' functions: one fit per fold, one CRDA0 per cell.
# Arguments: their crda.auxfuns.R, and a folder of inputs. Prints the seconds, then the errors.
arguments <- commandArgs(trailingOnly = TRUE)
source(arguments[1])
input <- function(name) {
  path <- file.path(arguments[2], name)
  readBin(path, "double", file.size(path) / 8)
}
y <- input("y")
folds <- input("folds")
kgrid <- input("kgrid")
X <- matrix(input("X"), ncol = length(y))
selectors <- list("inf", "var", 2, 1)
uniform <- rep(1 / max(y), max(y))

rates <- matrix(0, length(kgrid), length(selectors))
seconds <- system.time(for (fold in unique(folds)) {
  out <- folds == fold
  centred <- X - rowMeans(X[, !out])
  test <- centred[, out]
  fit <- CRDA_coefmat(centred[, !out], y[!out])
  for (j in seq_along(selectors)) for (k in seq_along(kgrid)) {
    yhat <- CRDA0(test, NULL, y[!out], kgrid[k], selectors[[j]], uniform, fit$B, fit$M)$yhat
    rates[k, j] <- rates[k, j] + mean(yhat != y[out])
  }
})[["elapsed"]]
options(digits = 17)
cat(seconds, rates / length(unique(folds)))
