"""Both methods in plain NumPy, straight from their formulas, sharing no code with the modules.

The tests hold the modules to these.
Labels here are positions 0..K-1.
"""

import numpy as np

# ---- GenSVM -------------------------------------------------------------------------------------


def simplex(K):
    U = np.zeros((K, K - 1))
    for j in range(1, K):
        U[:j, j - 1] = -1 / np.sqrt(2 * j * (j + 1))
        U[j, j - 1] = j / np.sqrt(2 * j * (j + 1))
    return U


def hinge(q, kappa):
    curved = np.maximum(1 - q, 0) ** 2 / (2 * (kappa + 1))
    return np.where(q <= -kappa, 1 - q - (kappa + 1) / 2, curved)


def margins(Z, y, V):
    """Return q_ij = z_i' V (u_yi - u_j), and the mask of j != y_i."""
    K = V.shape[1] + 1
    scores = Z @ V @ simplex(K).T
    return scores[np.arange(len(y)), y][:, None] - scores, y[:, None] != np.arange(K)


def loss(Z, y, rho, p, kappa, lambda_, V):
    q, other = margins(Z, y, V)
    errors = (other * hinge(q, kappa) ** p).sum(axis=1) ** (1 / p)
    return np.mean(rho * errors) + lambda_ * np.sum(V[1:] ** 2)


def quadratic_coefficient(q, p, kappa):
    if p == 2:
        return np.full_like(q, 1.5)
    phi = 1 - q - (kappa + 1) / 2
    low, high = q <= (p + kappa - 1) / (p - 2), q > 1
    base = np.select([low, high], [phi, p * phi / (p - 2)], (kappa + 1) / 2)
    return np.where(low | high, p * p, p * (2 * p - 1)) / 4 * base ** (p - 2)


def majorizer_terms(Z, y, rho, p, kappa, Vbar):
    """Return the paper's A, B and Gamma at Vbar."""
    q, other = margins(Z, y, Vbar)
    h, U = other * hinge(q, kappa), simplex(Vbar.shape[1] + 1)
    simple = (h > 0).sum(axis=1, keepdims=True) <= 1
    power = np.where(simple, 1, p)
    total = (h**power).sum(axis=1, keepdims=True)
    omega = np.where(simple, 1, total) ** (1 / power - 1) / power
    weight = rho[:, None] / len(y)
    a = np.where(simple, quadratic_coefficient(q, 1, kappa), quadratic_coefficient(q, p, kappa))
    slope = np.clip((1 - q) / (kappa + 1), 0, 1) * power * h ** (power - 1)
    c = a * q * q + slope * q + h**power
    A = (weight * omega * other * a).sum(axis=1, keepdims=True)
    beta = weight * omega * other * slope / 2
    B = beta.sum(axis=1, keepdims=True) * U[y] - beta @ U
    Gamma = np.sum(weight * omega * other * (c - a * q * q)) + np.sum(A * (Z @ Vbar) ** 2)
    return A, B, Gamma + np.sum(weight * (1 - 1 / power) * total ** (1 / power))


def majorizer(Z, y, rho, p, kappa, lambda_, V, Vbar):
    """Return the paper's whole majorizer, and the size of its terms, which partly cancel."""
    A, B, Gamma = majorizer_terms(Z, y, rho, p, kappa, Vbar)
    quadratic = A * (Z @ (V - 2 * Vbar)) * (Z @ V)
    linear = -2 * B * (Z @ V)
    value = quadratic.sum() + linear.sum() + Gamma + lambda_ * np.sum(V[1:] ** 2)
    return value, abs(value) + abs(quadratic).sum() + abs(linear).sum() + A.sum()


def update(Z, y, rho, p, kappa, lambda_, V):
    """Minimise the paper's majorizer at V."""
    A, B, _ = majorizer_terms(Z, y, rho, p, kappa, V)
    ZAZ = Z.T @ (A * Z)
    J = np.diag(np.arange(len(V)) > 0)
    return np.linalg.solve(ZAZ + lambda_ * J, ZAZ @ V + Z.T @ B)


def nearest_vertex(X, W, t):
    points = X @ W + t
    return ((points[:, None, :] - simplex(len(t) + 1)) ** 2).sum(axis=2).argmin(axis=1)


# ---- CRDA ---------------------------------------------------------------------------------------


def smaller_gram(X):
    return X.T @ X if X.shape[0] > X.shape[1] else X @ X.T


def regparam(X):
    p, n = X.shape
    varies = np.ptp(X, axis=1) > 0
    X = X - X.mean(axis=1, keepdims=True)
    gram, squares = smaller_gram(X), X[varies] ** 2
    g2 = ((squares**2).mean(axis=1) / squares.mean(axis=1) ** 2 - 3).sum() / p
    kappa = max((n - 1) / ((n - 2) * (n - 3)) * ((n + 1) * g2 + 6) / 3, -1.95 / (p + 2))
    t2 = kappa / n
    t1 = 1 / (n - 1) + t2
    b = (1 + t2) / (1 + t1 * (1 - 2 * t1) + t2 * (2 + t1 + t2))
    gamma = b * p * (np.sum(gram**2) / np.trace(gram) ** 2 - t1 / (1 + t2))
    excess = np.clip(gamma - 1, 0, p - 1)
    return excess and excess / (excess + (gamma + p) * t1 + gamma * t2)


def coefficients(X, y, al):
    """Return B and M, by Woodbury's identity if the data are wide."""
    p, n = X.shape
    classes, y = np.unique(y, return_inverse=True)
    M = X @ np.eye(classes.size)[y] / np.bincount(y)
    R = X - M[:, y]
    gram = smaller_gram(R)
    eta = (1 - al) * np.trace(gram) / (n * p)
    system = al / n * gram + eta * np.eye(len(gram))
    if p <= n:
        return np.linalg.solve(system, M), M
    return (M - al / n * (R @ np.linalg.solve(system, R.T @ M))) / eta, M


def lengths(B, q):
    return B.var(axis=1) if q == "var" else np.linalg.norm(B, float(q), axis=1)


def threshold(B, K, q):
    kept = np.argsort(-lengths(B, q), kind="stable")[:K]
    sparse = np.zeros_like(B)
    sparse[kept] = B[kept]
    return sparse


def scores(Xt, B, M, prior):
    return Xt.T @ B - (M * B).sum(axis=0) / 2 + np.log(prior)


def cverr(X, y, folds, kgrid, selectors=("inf", "var", 2, 1)):
    """Fit each fold on its own, with a uniform prior. Features are ranked once per selector."""
    rates = np.zeros((folds.max() + 1, len(kgrid), len(selectors)))
    for fold, table in enumerate(rates):
        train, test = X[:, folds != fold], X[:, folds == fold]
        mean = train.mean(axis=1, keepdims=True)
        train, test, classes = train - mean, test - mean, np.unique(y[folds != fold])
        B, M = coefficients(train, y[folds != fold], regparam(train))
        for column, q in enumerate(selectors):
            ranking = np.argsort(-lengths(B, q), kind="stable")
            for row, K in enumerate(kgrid):
                kept = ranking[:K]
                found = scores(test[kept], B[kept], M[kept], 1)
                best = (found.max(axis=1, keepdims=True) - found < 1e-12).argmax(axis=1)  # ties
                table[row, column] = np.mean(classes[best] != y[folds == fold])
    return rates.mean(axis=0)
