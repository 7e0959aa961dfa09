"""Made-up tables for the vertical and transfer examples: three firms see traces of the same habits."""

import csv
from pathlib import Path

import numpy as np

PEOPLE = 6000
EXAMPLES = Path(__file__).parent.parent
rng = np.random.default_rng(0)

wealth, care, stress = rng.normal(size=(3, PEOPLE))
defaulted = 0.8 * wealth + care - stress + 0.5 * rng.normal(size=PEOPLE) < -1


def blurred(values):
    return np.round(values + 0.4 * rng.normal(size=PEOPLE), 2)


bank = {"income": blurred(wealth + 4), "age": np.round(45 + 8 * blurred(0.3 * care))}
shop = {"returns": blurred(3 - care), "basket": blurred(0.3 * wealth + 5), "visits": blurred(stress + 4)}
phone = {
    "late_bills": blurred(stress - care + 4),
    "night_calls": blurred(stress + 3),
    "plan": blurred(wealth + 3),
}
labels = {"defaulted": np.where(defaulted, "yes", "no")}


def write(name, people, columns, spell=str, id_column="customer"):
    with (EXAMPLES / name).open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow([id_column, *columns])
        table.writerows(
            [spell(n + 1), *(values[n] for values in columns.values())] for n in rng.permutation(people)
        )


write("vertical/bank.csv", np.arange(4500), bank | labels)
write("vertical/applicants.csv", np.arange(4500, 5100), bank)
write("vertical/shop.csv", np.arange(500, 6000), shop, spell="{:06}".format)
write("vertical/phone.csv", np.arange(5000), phone, id_column="subscriber")

# The shop knows how 60 of its 2,400 customers did, and shares 400 customers with the phone company.
few = {"defaulted": np.where(np.arange(PEOPLE) >= PEOPLE - 60, labels["defaulted"], "")}
write("transfer/phone.csv", np.arange(4000), phone | labels)
write("transfer/shop.csv", np.arange(3600, PEOPLE), shop | few)
