% Time the authors' msvmmaj at its defaults. The argument is the folder that holds it.
% Reads the file "data", whose last column is the labels, and writes "seconds" and "V".
addpath(argv(){1});
data = load("data");
X = data(:, 1:end - 1);
y = data(:, end);

budget = 1;  % seconds, within which the call is repeated
runs = [];
while sum(runs) < budget
  rand("state", 0);
  tic;
  [W, t] = msvmmaj(X, y);
  runs(end + 1) = toc;
end

seconds = min(runs);
V = [t'; W];
save("-ascii", "-double", "seconds", "seconds");
save("-ascii", "-double", "V", "V");
