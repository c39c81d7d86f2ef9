"""The DREAM Challenge method of team UWisc-Madison-BMI."""
