"""An Optuna search for the learning rate. Copy it beside train.py, and run: python sweep.py --task regression.py

Its flags go to every trial, and each trial gets a new folder in runs/. It also runs under torchrun.
"""

import sys

import optuna

import train


def objective(trial: optuna.Trial) -> float:
    lr = trial.suggest_float("lr", 1e-3, 10, log=True)
    best_row = train.main([*sys.argv[1:], "--optimizer", "sgd", "--lr", str(lr)])
    return best_row["val/loss"]


if __name__ == "__main__":
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))  # seeded, so that all ranks choose alike
    study.enqueue_trial({"lr": 10})  # this trial diverges: it is marked as failed, and the study goes on
    study.optimize(objective, n_trials=6, catch=FloatingPointError)
    print(f"The best is {study.best_params}, with a loss of {study.best_value}")
