# cv.glmnet with five inner folds, on each outer split of one data set.
# Arguments: a folder of inputs, and glmnet's alpha. Writes into that folder, for each split,
# the test samples' class probabilities, the number of genes kept and the seconds for the fit.
suppressMessages(library(glmnet))
arguments <- commandArgs(trailingOnly = TRUE)
input <- function(name) {
  path <- file.path(arguments[1], name)
  readBin(path, "double", file.size(path) / 8)
}
y <- factor(input("y"))
X <- matrix(input("X"), nrow = length(y))
held <- matrix(input("held"), nrow = length(y)) == 1
family <- if (nlevels(y) == 2) "binomial" else "multinomial"

set.seed(0)
results <- apply(held, 2, simplify = FALSE, function(out) {
  train <- X[!out, ]
  labels <- y[!out]
  folds <- integer(length(labels))
  folds[order(labels, runif(length(labels)))] <- rep_len(1:5, length(labels))
  seconds <- system.time(fit <- suppressWarnings(
    cv.glmnet(train, labels, family = family, alpha = as.numeric(arguments[2]), foldid = folds)
  ))[["elapsed"]]
  chances <- drop(predict(fit, X[out, ], s = "lambda.min", type = "response"))
  if (family == "binomial") chances <- cbind(1 - chances, chances)
  kept <- unique(unlist(predict(fit, s = "lambda.min", type = "nonzero")))
  list(probabilities = unname(chances), genes = length(kept), seconds = seconds)
})
jsonlite::write_json(results, file.path(arguments[1], "results"), auto_unbox = TRUE, digits = NA)
